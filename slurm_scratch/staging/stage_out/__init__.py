"""Saves results from every node. `caller` runs in the user's command, and `node` in each agent."""
