"""Latent-variable and autoregressive generative models."""
