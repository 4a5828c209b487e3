"""Figures that the compilers give for kernels on chips that are not there. None is a timing."""
