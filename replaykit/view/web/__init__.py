"""The web page, and the local server that answers its questions."""
