"""Labelled images: finding splits, decoding, resizing and sampling."""
