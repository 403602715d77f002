"""Every difference between protocol revisions. Past this package, all speak the newest."""
