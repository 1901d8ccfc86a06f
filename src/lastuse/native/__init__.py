"""Building C++ on first use."""
