"""The host side that kernel backends share. Importing it does not load the DSL."""
