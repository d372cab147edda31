"""Kaldi's file formats. This package is the only importer of kaldiio."""
