"""A report for people to look at: graphs as text and as DOT, and the page."""
