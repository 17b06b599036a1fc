"""Tables, figures, pages and the regression check, made from stored records."""
