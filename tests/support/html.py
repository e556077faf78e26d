"""A page as its elements and its text."""

from html.parser import HTMLParser


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag != "style":
            self.text += text.replace("\N{NO-BREAK SPACE}", " ")

    def shape(self):
        return [(name, sorted(attributes)) for name, attributes in self.elements]

    def heat_cells(self):
        return [one for name, one in self.elements if name == "i" and "data-layer" in one]
