"""Convolutional networks: a timm backbone, UniForm included; an attention block; and a head."""
