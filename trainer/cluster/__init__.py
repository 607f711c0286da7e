"""Many processes: how they find and talk to each other, and how a cluster is asked to start them."""
