"""The agents, and the interface that they and a user's own agent implement."""
