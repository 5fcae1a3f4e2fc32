"""Facts about a graph that several passes need. Nothing here changes a graph."""
