"""Wall times of the ways in which programs call attention, and of whole training steps."""
