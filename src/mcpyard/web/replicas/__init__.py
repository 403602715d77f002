"""Several hubs on one PostgreSQL, acting as one behind a balancer."""
