"""From a trained field to a form that is quick to render and small enough to send. Here lies what all forms share."""
