"""The checks of `virtualflow prove`. They import no framework, and run what is in `scripts` as processes."""
