"""RMS normalisation, multiplied by an activated gate."""
