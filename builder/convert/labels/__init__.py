"""The readers of labelling tools' files. Each gives `LabelledSet`, which `import_labels` writes."""
