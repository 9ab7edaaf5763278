"""The parameters that the functions of `cl.learn` share."""

LAKE = """\
lake
    The selected runs. Choose one output first, as with `sel(z=0)`; several outputs are mixed
    only if the selection names them. Several suites or volumes give one set, whose labels must be
    cosmological if the suites differ."""

LABELS = """\
labels
    The parameters to infer: names or aliases of the suite's parameters, feedback amplitudes such
    as "A_SN1", "S8", or "all" for every parameter that differs among the runs. By default they are
    Omega0 and sigma8, or the labels of `like`."""

SPLIT = """\
split
    The `cl.learn.Split` that assigns runs to training, validation and test, or just its seed. By
    default it is `Split()`, or the split of `like`."""

LIKE = """\
like
    A set of the same kind whose labels, split and normalisation to reuse, so that a model trained
    on that set can be tested on this one. `cl.learn.TrainingSet.for_lake` passes it for you. By
    default the normalisation is measured on this set's own training side."""

MISSING = """\
missing
    What to do if a selected box lacks the product that is needed: "raise" an error that lists the
    gaps, or "drop" the runs that have them."""

MODEL = """\
model
    The baseline's name. Spectra take "flow" (the default), "mlp" or "forest". The other kinds of
    set have one model each: "cnn" for maps, "gnn" for graphs and "emulator" for profiles."""
