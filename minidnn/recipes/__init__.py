"""From labelled samples to a trained and scored classifier, with good defaults.

`Classifier` holds the settings, from which `classifier.plan` makes a `Run`, whose `fit` trains it
and whose `scores` judge it. Remarks and warnings go to the caller's `Voice`.
"""
