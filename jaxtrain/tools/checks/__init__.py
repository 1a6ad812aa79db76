"""The checks of `jaxtrain check`: does this machine train rightly, and how fast?"""
