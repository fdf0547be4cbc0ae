"""Shows values, figures and data frames. Each module is loaded when it is first needed."""
