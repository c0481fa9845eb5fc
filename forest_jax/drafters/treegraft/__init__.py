"""TreeGraft (arXiv 2608.26112): a cheap and a strong drafter build one tree, and a scheduler decides between them."""
