"""Publishing a folder to the Hugging Face Hub or to a bucket."""
