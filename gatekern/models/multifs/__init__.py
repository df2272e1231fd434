"""MultiFS (Liu et al., WSDM 2024): feature selection for several scenarios at once."""
