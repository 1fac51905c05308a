"""The Python side of the crate `envs`: the processes that run a user's class, tools and rewards."""
