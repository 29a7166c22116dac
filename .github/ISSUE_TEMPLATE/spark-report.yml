name: A run on real Sparks
description: Tell us how a recipe did on your machines, whether it worked or not.
title: "RECIPE on N Sparks: "
body:
  - type: markdown
    attributes:
      value: |
        A recipe is marked as having run on a Spark on the strength of these reports. On the head, run:

        ```sh
        sparkgap down                # the rehearsal and the kernel benchmark need the memory
        sparkgap report --measure    # add --full if you can spare an hour or more
        ```

        It writes `sparkgap-report-TIME.md` and sends nothing. Secrets, addresses and the names of hosts and users are
        removed. A part that fails is as useful as one that passes.
  - type: textarea
    id: report
    attributes:
      label: The report
      description: Read the file, then drag it here.
    validations:
      required: true
  - type: input
    id: machines
    attributes:
      label: Your machines
      description: Their maker and number, and how they are cabled.
      placeholder: Two DGX Sparks, one QSFP cable
    validations:
      required: true
  - type: textarea
    id: notes
    attributes:
      label: What went wrong, or what you had to change
