"""What `import_capture` reads: calibrations, tracks, and the folder of a recording."""
