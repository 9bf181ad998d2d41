"""The settings and dataset options that cannot matter, each with the reason."""

INERT = {
    "Settings.start_batch": "Both values mean that a run continues at the batch where it stopped.",
    "pretrain.copy_output_layer": "Both values mean that the output layer is copied like any other.",
    "extern_data.available_for_inference": "A layer reads the keys that it needs.",
    "extern_data.name": "The key is the name.",
    "Dataset.estimated_num_seqs": "Only an iterable does not know its size.",
    "LmDataset.unique_seq_tags": "The tags are line numbers.",
    "TranslationDataset.unique_seq_tags": "The tags are line numbers.",
}
