"""From labelled images to a trained and scored classifier, with good defaults.

`runs.start(data, Settings(...))` plans a `Run`, whose `fit` trains it and whose `scores` judge
it. Nothing here prints: remarks and warnings go to the caller's `Voice`.
"""
