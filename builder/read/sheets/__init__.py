"""Contact sheets, and the colours and overlays that they share with the viewer."""
