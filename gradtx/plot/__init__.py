"""Pictures of landscapes, runs and curvature. Needs matplotlib: install the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

try:
    from gradtx.plot.charts import losses, slice, spectrum, sweep
    from gradtx.plot.fits import curve_fit
    from gradtx.plot.landscapes import animate, paths
except ModuleNotFoundError as error:
    error.add_note("gradtx.plot needs the plot extra: pip install matplotlib")
    raise

__all__ = ["animate", "curve_fit", "losses", "paths", "slice", "spectrum", "sweep"]
