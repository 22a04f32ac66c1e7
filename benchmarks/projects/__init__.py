"""Five ordinary Lightning projects, as a newcomer would write them. None is tuned."""
