"""The modules from which the families are composed."""
