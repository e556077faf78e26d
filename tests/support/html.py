"""A page as its elements and its text."""

from html.parser import HTMLParser


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements, self.text, self.said = [], "", ""  # `said` lacks the whole names that a click opens
        self._in_whole_name = False
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self._in_whole_name = name == "code" and not attributes

    def handle_endtag(self, name):
        self._in_whole_name = False

    def handle_data(self, text):
        if self.lasttag != "style":
            self.text += text.replace("\N{NO-BREAK SPACE}", " ")
            if not self._in_whole_name:
                self.said += text.replace("\N{NO-BREAK SPACE}", " ")

    def shape(self):
        return [(name, sorted(attributes)) for name, attributes in self.elements if name != "wbr"]

    def heat_cells(self):
        return [one for name, one in self.elements if name == "i" and "data-layer" in one]
