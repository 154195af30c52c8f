"""`bias`, `alibi_slopes` and `dropout_p`, with ops of their own so that other calls pay nothing."""
