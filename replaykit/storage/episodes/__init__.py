"""Episodes: the links from each row to its neighbours, and the index that is built from them."""
