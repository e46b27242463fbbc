"""Row tables, and the reader, sampler and loader that work from them."""
