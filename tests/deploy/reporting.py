from fedsim.extend import Method, Training


class Reporting(Method):
    def fit(self, client):
        client.metrics["rows"] = client.examples
        return Training(client.received)

    def personalize(self, client):
        return (yield Training(client.received))
