Keywords = dict
