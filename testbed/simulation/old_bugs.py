BUGS = {}


def put_back(name):
    pass
