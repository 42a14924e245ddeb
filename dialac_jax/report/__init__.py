"""Tables, figures and the HTML page, made from a work directory's files alone."""
