"""Turns a pretrained model in the format of Hugging Face into a model folder."""
