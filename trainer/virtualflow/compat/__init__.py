"""Every private name and every patch of code that is not ours."""
