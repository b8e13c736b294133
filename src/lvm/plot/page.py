"""The figure that lvm's plots return. Importing this module imports matplotlib."""

from io import BytesIO

from matplotlib.figure import Figure


class Page(Figure):
    """A figure that a notebook shows as a picture, even if pyplot has never been used there."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := BytesIO(), format="png")
        return picture.getvalue()
