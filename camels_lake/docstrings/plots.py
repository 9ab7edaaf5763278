"""The parameters that the functions of `cl.plot` share."""

AX = """\
ax
    The axes to draw in. By default a new pyplot figure is made."""

FIGURE = """\
figure
    An empty figure to draw in, which is resized to fit the panels. By default a new pyplot figure
    is made."""

LABEL = """\
label
    The label of the vertical axis, which may contain mathtext. By default it is made from the
    result's `long_name` and `units`."""

COLOUR_SCALE = """\
scale
    The colour scale: "log", "linear", or "auto", which is logarithmic if no value is negative and
    the limits differ by more than a factor of 30. If "log" meets negative values and there are no
    `limits`, it is logarithmic on both sides of zero.
limits
    The values (low, high) at the ends of the colour scale, in the result's units. By default they
    leave out the most extreme values, and are symmetric about zero if both signs occur."""
