"""The names under which pickles of loaded models look for their classes."""
