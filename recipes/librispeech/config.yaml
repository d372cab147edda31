# The network and its training follow the hours that are there.
{}
