"""Measuring speed levers on this machine, and keeping those that help and change nothing."""
