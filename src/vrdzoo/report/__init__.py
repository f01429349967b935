"""Tables and plots that compare runs, and drawings of scenes."""
