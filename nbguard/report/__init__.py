"""One report as HTML, SVG, text and JSON."""
