"""A STAND-IN for the HTTP server of TensorFold's published image: as strict, and with the same faults.

Like the real one, it turns Responses and Messages into chat, renders that as text, and reads every spelling of a
control token in that text as the token. It uses only the standard library, so that it runs in a bare container.
"""
